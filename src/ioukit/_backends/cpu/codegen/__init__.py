"""LLVM code generation. It is imported only on a cache miss.

The code is explicitly vectorized, so SIMD does not depend on LLVM's auto-vectorizer.
"""
