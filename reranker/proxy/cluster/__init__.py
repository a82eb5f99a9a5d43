"""Connections to the cluster's nodes."""
