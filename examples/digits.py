"""Trains a classifier on scikit-learn's handwritten digits, with a tape around each step."""

import numpy as np
from sklearn.datasets import load_digits

import zyxc
from zyxc import nn, optim

EPOCHS = 15
BATCH = 64
HELD_OUT = 360


def main() -> None:
    rng = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = optim.AdamW(model)
    for epoch in range(EPOCHS):
        optimizer.lr = 1e-2 * (1 - epoch / EPOCHS)
        # Whole batches only, so that every step is the same graph and only the first one compiles.
        for batch in rng.choice(training, (len(training) // BATCH, BATCH), replace=False):
            with zyxc.Tape() as tape:
                loss = nn.cross_entropy(model(images[batch]), labels[batch])
                optimizer.step(tape.gradient(loss, model.parameters()))
        print(f"epoch {epoch + 1:2}  loss {float(loss):.3f}")

    guesses = zyxc.argmax(model.eval()(images[held_out]), axis=1).numpy()
    print(f"accuracy on {HELD_OUT} held-out digits: {np.mean(guesses == labels[held_out]):.1%}")


if __name__ == "__main__":
    main()
