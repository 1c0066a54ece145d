"""What the base class does for any swap."""

import inspect
import pickle

import pytest
import torch
from torch import nn

import fastctc
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.usage import usage_of


class Doubling(nn.Module):
    def forward(self, x, scale=2):
        return scale * x


class Adding(Swap):
    description = "a sum"

    def why_declined(self, module, /, x, scale=2):
        return None if scale == 2 else "its scale was not 2"

    def run(self, module, /, x, scale=2):
        return x + x


def test_calls_are_counted_and_a_declined_one_runs_the_modules_own_code():
    module = Doubling()
    Adding.apply(module)
    usage = usage_of(module)
    assert module(torch.tensor(1)) == 2
    assert (usage.ran, usage.declined) == (1, None)
    assert module(x=torch.tensor(1), scale=3) == 3
    assert (usage.ran, usage.declined) == (1, "its scale was not 2")


def test_the_replaced_method_keeps_its_signature():
    module = Doubling()
    Adding.apply(module)
    assert inspect.signature(module.forward) == inspect.signature(Doubling().forward)
    assert inspect.getfullargspec(module.forward) == inspect.getfullargspec(Doubling().forward)


def test_a_method_that_outlives_unpatch_runs_the_modules_own_code():
    module = Doubling()
    Adding.apply(module)
    kept = module.forward
    fastctc.unpatch(module)
    assert type(module) is Doubling
    assert kept(torch.tensor(1)) == 2
    assert usage_of(module).ran == 0


def test_pickling_a_swap_without_a_key_says_where_to_add_one():
    module = Doubling()
    Adding.apply(module)
    with pytest.raises(pickle.PicklingError, match="Adding has no key: add a row to KEYS"):
        pickle.dumps(module)
