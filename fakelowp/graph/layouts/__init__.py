"""Which elements each operator combines. Both engines use this, so nothing here computes on a tensor."""
