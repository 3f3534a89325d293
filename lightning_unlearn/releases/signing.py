"""OpenSSF Model Signing with an elliptic-curve key. Nothing here goes online."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from lightning_unlearn.errors import UnlearningError

SIGNATURE = "model.sig"
_UNUSABLE = (ValueError, TypeError, AttributeError, UnsupportedAlgorithm)  # another kind of key has no `curve`
_CURVES = "a PEM file of an elliptic-curve {} key, on P-256, P-384 or P-521"


def signer(private_key: str | os.PathLike[str]) -> Callable[[Path], None]:
    """Read the key, and return what signs a folder with it."""
    library, path = _library(), _key_file(private_key, "private")
    try:
        config = library.signing.Config().use_elliptic_key_signer(private_key=path)
    except (OSError, *_UNUSABLE) as error:
        raise UnlearningError(
            f"Cannot sign with {path}: it must be {_CURVES.format('private')}, without a password. This makes one: "
            "`openssl ecparam -name prime256v1 -genkey -noout -out key.pem`."
        ) from error
    config.set_hashing_config(_whole_folder(library))
    return lambda folder: config.sign(folder, folder / SIGNATURE)


def check_signature(folder: Path, public_key: str | os.PathLike[str]) -> None:
    """Refuse unless that key signed exactly the files that are in the folder now."""
    library, path = _library(), _key_file(public_key, "public")
    try:
        config = library.verifying.Config().use_elliptic_key_verifier(public_key=path)
    except (OSError, *_UNUSABLE) as error:
        raise UnlearningError(
            f"Cannot verify with {path}: it must be {_CURVES.format('public')}. The signer makes it with "
            "`openssl ec -in key.pem -pubout -out key.pub`."
        ) from error
    if not (folder / SIGNATURE).is_file():
        raise UnlearningError(f"{folder} has no signature: {SIGNATURE} is missing.")
    try:
        config.set_hashing_config(_whole_folder(library)).verify(folder, folder / SIGNATURE)
    except Exception as error:  # the signature is outside input, on which its parsers can raise anything
        if str(error).startswith("Key mismatch"):
            problem = f"it was not made with the key {path}"
        elif str(error).startswith("Signature mismatch"):
            problem = f"a file was changed, added or removed after signing. {str(error).partition(': ')[2]:.600}"
        else:
            cause = "it does not match what it signs" if isinstance(error, InvalidSignature) else type(error).__name__
            problem = f"{SIGNATURE} is damaged or forged ({cause})"
        raise UnlearningError(f"The signature of {folder} is not valid: {problem}.") from error


def _key_file(key: str | os.PathLike[str], kind: str) -> Path:
    if not isinstance(key, str | os.PathLike) or "-----BEGIN" in str(key):  # a message must not repeat a key
        raise UnlearningError(f"`{kind}_key` must be the path of the key's file, and not the key itself.")
    path = Path(key).expanduser()
    if not path.exists():
        raise UnlearningError(f"There is no {kind} key at {path}.")
    return path


def _whole_folder(library: ModuleType) -> object:
    # By default it passes over git's files, among which one could be added unseen.
    return library.hashing.Config().set_ignored_paths(paths=[SIGNATURE], ignore_git_paths=False)


def _library() -> ModuleType:
    try:
        import model_signing
    except ImportError as error:
        raise UnlearningError("Signatures need an extra: `pip install 'lightning-unlearn[sign]'`.") from error
    return model_signing
