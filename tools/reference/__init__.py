"""Writes down the public API, for users in docs/reference/ and for the tests in tests/api/.

python -m tools.reference            # writes both, unless that would break a promise
python -m tools.reference --check    # fails if either is stale
"""
