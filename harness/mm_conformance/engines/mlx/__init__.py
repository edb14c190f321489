"""The adapter for Apple's MLX, through mlx-lm for text and mlx-vlm for models with media."""
