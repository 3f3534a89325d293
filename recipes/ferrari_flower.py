"""Federated feature unlearning on Flower: clients train by FedAvg, then one removes a backdoor alone.

pip install -e ".[flower]"
python -m recipes.ferrari_flower [--data FOLDER] [--clients 4] [--rounds 3]

The server is this process, and each client another, over loopback. Half of the first client's rows are poisoned. In a
last round the server calls on that client only, checks its record against the weights that it sends, and adopts them.
"""

import argparse
import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads this once, when it is imported
os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112 - gRPC would send even loopback through a configured proxy
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

import lightning as L
import torch
from flwr.client import NumPyClient, start_client
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg
from flwr.supercore import telemetry
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import Certificate, Ferrari, UnlearningError
from lightning_unlearn.records.lineage import Lineage
from recipes.datasets import fashion_mnist
from recipes.feature_removal import print_table, trainer_with
from recipes.ferrari_backdoor import TRIGGER, attack_on, poisoned
from recipes.small_cnn import SmallCNN, accuracy

HOST = "127.0.0.1"
PATIENCE = 300  # seconds, for the server and the clients to find each other


def weights_of(model):
    return [tensor.cpu().numpy() for tensor in model.state_dict().values()]


def model_with(weights):
    model = SmallCNN()
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    return model


class Client(NumPyClient):
    """Trains for an epoch in each round. With a `mask`, it also asks for that feature's removal."""

    def __init__(self, data, mask, root):
        self.loader, self.mask, self.root = DataLoader(data, 128, shuffle=True), mask, root

    def fit(self, parameters, config):
        model, rows = model_with(parameters), len(self.loader.dataset)
        if not config.get("unlearn"):
            trainer_with(epochs=1, root=self.root).fit(model, self.loader)
            return weights_of(model), rows, {"asks": self.mask is not None}
        # The global model is new to this client's ledgers, so it is adopted in a folder of its own.
        method = Ferrari(mask=self.mask, dirpath=Lineage.numbered(self.root / "checkpoints" / "unlearning").folder)
        try:
            record = trainer_with(method, epochs=1, root=self.root).unlearn(self.loader, model=model)
        except UnlearningError as error:
            return parameters, rows, {"refusal": str(error)}
        return weights_of(model), rows, {"record": record.to_json()}


class FedAvgThenUnlearn(FedAvg):
    """`rounds` of FedAvg over all clients, then one round of the client that asked."""

    def __init__(self, rounds, clients, **options):
        everyone = {"min_fit_clients": clients, "min_available_clients": clients, "min_evaluate_clients": 0}
        super().__init__(
            fraction_evaluate=0.0, inplace=False, fit_metrics_aggregation_fn=lambda _: {}, **everyone, **options
        )
        self.rounds, self.asking, self.record = rounds, None, None

    def configure_fit(self, server_round, parameters, client_manager):
        if server_round > self.rounds:
            return [(self.asking, FitIns(parameters, {"unlearn": True}))]
        if not client_manager.wait_for(self.min_available_clients, PATIENCE):
            raise RuntimeError("Not every client has connected.")
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(self, server_round, results, failures):
        if failures:
            raise RuntimeError(f"A client failed in round {server_round}: {failures[0]!r}")
        if server_round <= self.rounds:
            self.asking = next(client for client, result in results if result.metrics["asks"])
            return super().aggregate_fit(server_round, results, failures)
        ((_, result),) = results
        if "refusal" in result.metrics:
            raise UnlearningError(f"The client could not remove its feature. {result.metrics['refusal']}")
        record = Certificate.from_json(result.metrics["record"])
        record.verify(model_with(parameters_to_ndarrays(result.parameters)))
        self.record = record
        return (
            result.parameters,
            {},
        )  # adopted whole: a mean with the other clients' weights would bring the feature back


def run_client(number, arguments, port):
    torch.set_num_threads(1)
    L.seed_everything(arguments.seed + 1 + number, verbose=False)
    images, labels = fashion_mnist(arguments.data)[0][number : arguments.rows : arguments.clients]
    data = TensorDataset(images, labels) if number else poisoned(images, labels, slice(None, None, 2))
    client = Client(data, None if number else TRIGGER, arguments.output)
    for _ in range(10 * PATIENCE):
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                break
        time.sleep(0.1)
    start_client(server_address=f"{HOST}:{port}", client=client.to_client(), insecure=True, max_retries=0)


def serve(arguments, port, test):
    """The global model's figures after each round, and the client's record."""
    attack, figures = attack_on(*test), {}

    def evaluate(server_round, weights, config):
        model = model_with(weights)
        name = f"round {server_round}" if server_round <= arguments.rounds else "Ferrari"
        figures[name] = {"accuracy": accuracy(model, TensorDataset(*test)), "attack success": accuracy(model, attack)}

    L.seed_everything(arguments.seed, verbose=False)
    start = ndarrays_to_parameters(weights_of(SmallCNN()))
    strategy = FedAvgThenUnlearn(arguments.rounds, arguments.clients, initial_parameters=start, evaluate_fn=evaluate)
    start_server(server_address=f"{HOST}:{port}", config=ServerConfig(arguments.rounds + 1), strategy=strategy)
    return figures, strategy.record


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="data", help="a folder of the idx files, or one to download them into")
    parser.add_argument("--rows", type=int, help="use only the first rows, for a quick look")
    parser.add_argument("--output", type=Path, default=Path(), help="the client's lineage goes under checkpoints/ here")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args(argv)
    if min(arguments.clients, arguments.rounds) < 1:
        parser.error("--clients and --rounds must be at least 1")
    if telemetry.FLWR_TELEMETRY_ENABLED != "0":
        parser.error("Flower was imported before this recipe, with its telemetry on. Set FLWR_TELEMETRY_ENABLED=0.")

    torch.set_num_threads(1)  # the clients are forked, which OpenMP's threads do not survive
    test = fashion_mnist(arguments.data)[1][: arguments.rows]  # any download happens once, here
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    clients = [context.Process(target=run_client, args=(n, arguments, port)) for n in range(arguments.clients)]
    for client in clients:
        client.start()
    try:
        figures, record = serve(arguments, port, test)
    finally:
        for client in clients:
            client.kill()
            client.join()
    if arguments.json:
        print(json.dumps({"figures": figures, "record": json.loads(record.to_json())}))
    else:
        print(f"{record}\n")
        print_table([figures])


if __name__ == "__main__":
    main()
