"""The CPU request behind the shares that the kubelet sets."""

_FEWEST, _MOST = 2, 262144
MOST_MILLICPUS = 256_000  # all that shares can express


def millicpus(shares: int, quota: int, period: int) -> int:
    if shares >= _MOST and quota > 0:  # from 256 CPUs on, only the limit tells
        return round(quota * 1000 / (period or 100_000))
    # The kubelet rounds down, so rounding up is exact.
    return -(-shares * 1000 // 1024) if shares > _FEWEST else 0
