"""Ordinary video, from a file or a webcam, turned into events."""
