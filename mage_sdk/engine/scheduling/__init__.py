"""Decides which tokens each forward pass computes, and which KV cache slots hold them.

`scheduler` admits requests and plans passes, `prefix_tree` gives out slots, `packing` describes a pass,
`generation` holds one reply as it grows, and `choices` restricts its tokens. None of them imports torch.
"""
