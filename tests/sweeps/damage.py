import random


def damaged_copies(data, count):
    """Seeded: cut short, or with a few of the bytes that hold something changed."""
    rng = random.Random(0)
    used = [place for place, byte in enumerate(data) if byte]
    for _ in range(count):
        copy = bytearray(data)
        for place in rng.sample(used, rng.choice((1, 1, 3))):
            copy[place] = rng.choice((rng.randrange(256), data[rng.choice(used)], copy[place] ^ 1))
        yield bytes(copy[: rng.choice(used)] if rng.random() < 0.1 else copy)
