"""Scenarios that run on every rank of a job. test_distributed.py starts the jobs."""
