"""Lineage for people and programs: one view, and every format rendered from it.

Objects (`objects`) become cards and arrows (`cards`, `flow`), and crowds of cards become groups
(`folding`). `view.Lineage` holds the three stages, and each format is a function of it.
"""
