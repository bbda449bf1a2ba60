"""The one federated trainer of every torch network.

A new network subclasses `NetworkModel` or `NetworkFusion`. A coordinator sees its weights as one
flat vector and never builds it. Only the modules of `mmsub.networks.torch` import torch.
"""
