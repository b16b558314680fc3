"""The functions of the `zyxc` namespace, on Tensors."""
