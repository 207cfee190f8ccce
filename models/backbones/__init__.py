"""Pretrained networks that other models build on."""
