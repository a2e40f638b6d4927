"""Tells from a model's config whether it will build, and how large it will be."""
