"""`muon-adamw audit`: shows how a model would be routed, without loading its weights."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from ...routing import route
from .skeleton import build_skeleton


def run(arguments: argparse.Namespace) -> None:
    # A model may print while it is built, which must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        model = build_skeleton(arguments.model, arguments.subfolder)
    routing = route(model, overrides=dict(arguments.override), per_head=arguments.per_head)
    name = type(model).__name__
    if arguments.json:
        print(json.dumps({"model": name, **routing.to_dict()}, indent=2))
    else:
        print(f"{name}\n\n{routing}")
