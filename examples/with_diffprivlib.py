"""diffprivlib's tools and models at epsilon 1, on the columns of `records.csv`."""

import numpy as np
from diffprivlib import models, tools

UNIT = (0, 1)


def mean(table):
    return tools.mean(table["x"].to_numpy(), epsilon=1, bounds=UNIT)


def histogram(table):
    return tools.histogram(table["x"].to_numpy(), epsilon=1, bins=4, range=UNIT)


def linear_regression(table):
    model = models.LinearRegression(epsilon=1, bounds_X=UNIT, bounds_y=UNIT)
    return model.fit(table[["x"]].to_numpy(), table["y"].to_numpy())


def linear_coefficients(table):
    """Only the slope is released, and the model has no intercept."""
    model = models.LinearRegression(epsilon=1, bounds_X=UNIT, bounds_y=UNIT, fit_intercept=False)
    x, y = table[["x", "y"]].to_numpy().clip(*UNIT).T
    return model.fit(x[:, None], y).coef_


def logistic_own_classes(table):
    model = models.LogisticRegression(epsilon=1, data_norm=1.5)
    return model.fit(table[["x", "y"]].to_numpy(), table["label"].to_numpy())


def logistic_own_norm(table, data_norm=None):
    """Two public records fix the classes, and only the coefficients are released."""
    x = np.vstack([table[["x", "y"]].to_numpy(), np.full((2, 2), 0.1)])
    y = np.append(table["label"].to_numpy() > 0, [False, True])
    return models.LogisticRegression(epsilon=1, data_norm=data_norm).fit(x, y).coef_


def logistic(table):
    return logistic_own_norm(table, data_norm=1.5)
