"""The pages of `tunegate up`, on which a person reviews answers and decides on versions."""
