"""A later fit that names the same rows in another way must not bring forgotten ones back."""

import pytest
from torch.utils.data import DataLoader

from lightning_unlearn import Retrain, Stream, UnlearningError
from lightning_unlearn.engine.naming import SAME_NAMES
from tests.contract.cases import every_method
from tests.support import Net, People, files_in, loader, trainer_for


def people(**columns):
    data = People()
    vars(data).update(columns)
    return data


def served(method, model, data):
    trainer = trainer_for(method(ids="names", dirpath="lineage"))
    trainer.fit(model, data)
    trainer.unlearn(["p3"])
    return model


@every_method
def test_other_ids_for_known_rows_are_refused_before_a_row_is_read(case):
    model, data = served(case.method, case.model(), loader()), people(emails=[f"{n}@x" for n in range(48)])
    before = files_in("lineage")
    with pytest.raises(UnlearningError, match="Pass `ids='names'`"):
        trainer_for(case.method(ids="emails", dirpath="lineage")).fit(model, loader(data))
    assert 3 not in data.read
    assert files_in("lineage") == before


@pytest.mark.parametrize("ids", [lambda data: data.numbers, range(100, 148)], ids=["function", "list"])
def test_a_function_or_a_list_is_held_to_the_attribute(ids):
    model = served(Retrain, Net(), loader())
    with pytest.raises(UnlearningError, match="Pass `ids='names'`"):
        trainer_for(Retrain(ids=ids, dirpath="lineage")).fit(model, loader())


@pytest.mark.parametrize("keeps_the_old", [True, False])
def test_the_same_ids_under_another_attribute_are_served(keeps_the_old):
    model, data = served(Retrain, Net(), loader()), people(renamed=People().names, erased={3})
    if not keeps_the_old:
        del data.names
    trainer = trainer_for(Retrain(ids="renamed", dirpath="lineage"))
    trainer.fit(model, loader(data))
    assert (SAME_NAMES in trainer.certify().assumptions) != keeps_the_old


def stream(key):
    samples = [{"names": f"p{n}", "number": n, 0: row[0], 1: row[1]} for n, row in enumerate(loader().dataset)]
    return DataLoader(Stream(samples, key), batch_size=8)


def test_a_data_set_is_held_to_the_key_of_an_earlier_stream():
    model = served(Retrain, Net(), stream("names"))
    with pytest.raises(UnlearningError, match="Pass `ids='names'`"):
        trainer_for(Retrain(ids="numbers", dirpath="lineage")).fit(model, loader())


@pytest.mark.parametrize("first", [loader, lambda: stream("names")], ids=["data set", "stream"])
def test_a_stream_is_held_to_the_earlier_key(first):
    model = served(Retrain, Net(), first())
    with pytest.raises(UnlearningError, match="'3' was forgotten as 'p3'"):
        trainer_for(Retrain(dirpath="lineage")).fit(model, stream(lambda sample: sample["number"]))


@pytest.mark.parametrize("key", ["names", lambda sample: sample["names"]], ids=["key", "function"])
def test_a_stream_with_the_same_ids_is_served(key):
    model, trainer = served(Retrain, Net(), loader()), trainer_for(Retrain(dirpath="lineage"))
    trainer.fit(model, stream(key))
    assert (SAME_NAMES in trainer.certify().assumptions) == callable(key)
