"""Turns outputs into verdicts and causes."""
