"""What each kind of space knows about its Laplacian: heat kernels, or eigenvalues and eigenvectors."""
