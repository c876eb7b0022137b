"""Decides from scores and a policy whether a candidate becomes the champion."""
