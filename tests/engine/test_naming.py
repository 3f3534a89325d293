"""A later fit that names the same rows in another way must not bring forgotten ones back."""

import pytest
import torch
from torch.utils.data import DataLoader, Subset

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


def fit(model, ids, data):
    trainer = trainer_for(Retrain(ids=ids, dirpath="lineage"), max_epochs=1)
    trainer.fit(model, loader(data))
    return trainer


@pytest.mark.parametrize("argument", ["train_dataloaders", "retain", "forget"])
def test_a_request_is_held_to_the_ids_of_the_fit(argument):
    data = people(authors=[number // 6 for number in range(48)])  # each author's id is also some row's number
    fit(model := Net(), "authors", data)
    arguments = {"forget": [0], "train_dataloaders": loader(data)} | {argument: loader(Subset(data, range(7, 48)))}
    before = files_in("lineage")
    with pytest.raises(UnlearningError, match="Pass `ids='authors'`"):
        trainer_for(Retrain(ids="numbers", dirpath="lineage")).unlearn(model=model, **arguments)
    assert files_in("lineage") == before


def test_the_attribute_of_any_earlier_fit_counts():
    model, others = served(Retrain, Net(), loader()), People(range(100, 116))
    fit(model, "numbers", others).unlearn([103], retain=loader(others))
    with pytest.raises(UnlearningError, match="Pass `ids='numbers'`"):
        fit(model, "names", others)


def test_a_data_set_without_the_attribute_does_not_hide_one_that_has_it():
    model, others = served(Retrain, Net(), loader()), People(range(100, 116))
    del others.names
    with pytest.raises(UnlearningError, match="Pass `ids='names'`"):
        fit(model, "numbers", People() + others)


def test_an_attribute_that_holds_no_ids_in_new_data_is_passed_over():
    model, others = served(Retrain, Net(), loader()), People(range(100, 116))
    others.names = 16
    assert SAME_NAMES in fit(model, "numbers", others).certify().assumptions


def test_new_rows_whose_own_ids_start_again_may_get_others():
    model, old, new = served(Retrain, Net(), loader()), People(erased={3}), People(range(100, 116))
    old.unique, new.unique, new.names = old.names, new.names, old.names[:16]
    trainer = fit(model, "unique", old + new)
    assert SAME_NAMES in trainer.certify().assumptions
    trainer.unlearn(["p103"]).verify(model)


@pytest.mark.parametrize("later", [range(48), range(100, 148)], ids=["same", "other"])
def test_a_list_after_a_list_is_an_assumption_if_it_has_new_ids(later):
    fit(model := Net(), range(48), People()).unlearn([3])
    assert (SAME_NAMES in fit(model, later, People()).certify().assumptions) == (later != range(48))


class Folder(People):
    def __init__(self, root):
        super().__init__()
        self.root, self.class_to_idx, self.samples = root, {"a": 0}, [(f"{root}/a/{n}.png", 0) for n in self.numbers]


def test_a_folder_is_held_to_its_paths_and_another_folder_is_not():
    def full(folder):
        return [path for path, _ in folder.samples]

    fit(model := Net(), None, Folder("2030")).unlearn(["a/3.png"])
    assert SAME_NAMES in fit(model, full, Folder("2031")).certify().assumptions
    with pytest.raises(UnlearningError, match="by their paths"):
        fit(model, full, Folder("2030"))


@pytest.mark.parametrize("key", ["id", 2])
@pytest.mark.parametrize("kind", [torch.tensor, lambda number: b"%d" % number], ids=["tensor", "bytes"])
def test_a_stream_is_held_to_any_kind_of_key_and_id(key, kind):
    samples = [{key: kind(n), "name": f"p{n}", 0: row[0], 1: row[1]} for n, row in enumerate(loader().dataset)]
    model, trainer = Net(), trainer_for(Retrain(dirpath="lineage"))
    trainer.fit(model, loader(Stream(samples, key)))
    trainer.unlearn([3])
    with pytest.raises(UnlearningError, match="'p3' was forgotten as '3'"):
        fit(model, None, Stream(samples, lambda sample: sample["name"]))
