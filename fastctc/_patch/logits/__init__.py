"""The tensor whose values are computed on first use, and how it reaches a fused op.

A swapped head returns a `Logits` (logits.py) and only remembers its call, as a `Projection`. What
the model then does to it is followed by steps.py and summed up in a `Formula`. A loss that receives
it runs that formula as a fused head (fused.py). So does a `gather` (gathering.py), and
`argmax` goes through it in chunks (best.py). Any other use computes the values (value.py).

A transducer's joiner returns the same tensor. Its projection (joint.py) has no input rows either,
only the two tensors from which they are made. Under tensor parallelism a projection has one rank's
part of the weight (shards.py), and its logits may have to stand for a DTensor (for_dtensor.py).
"""
