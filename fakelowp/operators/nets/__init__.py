"""Chains of operators from several families: small models, and what compilers fuse or fold."""
