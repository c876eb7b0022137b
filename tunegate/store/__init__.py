"""What tunegate keeps on disk, and how it is written safely."""
