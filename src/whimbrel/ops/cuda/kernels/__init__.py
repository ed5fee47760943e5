"""The Triton kernels, each beside the function that launches it on torch tensors.

What all of them keep to:
- A launch depends on shapes alone and never reads a tensor on the host, so a CUDA graph can hold it.
- Tensors are [rows, width], with neighbouring columns side by side and any stride between rows. Sums are float32.
- An index of -1 reads zeros and writes nothing. That is what a graph's padding is made of.
- No kernel is specialized on a number of rows, so a new batch size compiles nothing and changes no sum's order.
"""
