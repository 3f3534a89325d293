"""`make oldest` runs this: `pytorch_lightning` is not imported for the user, and may come last."""

import sys
import tempfile

from lightning_unlearn import Ridge
from tests.methods.heads.runs import people_probe
from tests.support import loader

with tempfile.TemporaryDirectory() as folder:
    method, model = Ridge(), people_probe()
    assert "pytorch_lightning" not in sys.modules
    import pytorch_lightning as pl

    trainer = pl.Trainer(callbacks=method, accelerator="cpu", max_epochs=1, barebones=True, default_root_dir=folder)
    trainer.fit(model, loader())
    certificate = trainer.unlearn([1])
    certificate.verify(model)
    assert certificate.versions["pytorch_lightning"] == pl.__version__
