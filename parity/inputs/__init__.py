"""What kernels are fed: tensors from GGUF files, and constructed edge inputs."""
