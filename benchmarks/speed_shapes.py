"""The parameter shapes that speed is measured on."""


def transformer(layers, width, hidden, vocabulary):
    layer = [(width, 3 * width), (3 * width,), (width, width), (width, hidden), (hidden,), (hidden, width)]
    return [(vocabulary, width), (1024, width)] + (layer + [(width,)] * 6) * layers + [(width,)] * 2


def resnet50():
    shapes, channels = [(7, 7, 3, 64)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes.append((1, 1, channels, 4 * width))
        for _ in range(blocks):
            shapes += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    return shapes + [shape[-1:] for shape in shapes] * 2 + [(2048, 1000), (1000,)]


MODELS = {
    "gpt2": transformer(12, 768, 3072, 50257),
    "ragged": transformer(6, 1000, 2730, 32003),
    "resnet50": resnet50(),
    "embedding": [(250_002, 512)],
    "small": [(64, 64 + i % 7 * 16) if i % 3 else (256 + i,) for i in range(300)],
    "varied": [(48 + i % 8 * 8, 96 + i % 5 * 24) for i in range(240)],  # 40 shapes
    "tiny": [(500 + i % 10 * 100,) for i in range(300)],
    "medium": transformer(6, 512, 2048, 32000),
    "medium x10": transformer(6, 512, 2048, 32000) * 10,
}
