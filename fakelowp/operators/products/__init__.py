"""MatMul, Gemm and Einsum."""
