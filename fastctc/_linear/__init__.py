"""What fused heads are made of. A head is an output layer and its loss in one op, which holds only
one chunk of the logits at a time.

`head.py` says when a head forms its gradients, and `layer.py` has the chunk loop. That takes its
rows from `rows.py`, its chunks from `plan.py` and its matrix products from `products.py`.
"""
