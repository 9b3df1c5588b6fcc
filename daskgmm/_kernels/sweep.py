"""The forms of a precision factor U, where U Uᵀ = Σ⁻¹. Each has its own loops in a sweep."""

TRIANGULAR = 0  # (k, d, d): an upper triangular matrix for each component
SHARED = 1  # (1, d, d): one upper triangular matrix for all components
DIAGONAL = 2  # (k, d)
ISOTROPIC = 3  # (k, 1)
