"""The fused CTC head: `linear_ctc_loss` and `self_conditioned_ctc`."""
