"""The names that stored pickles have for the swap of transformers' `*ForCTC` models."""

from fastctc._patch.causal_lm import CausalLM

CtcModel = InForward = InLossFunction = CausalLM
