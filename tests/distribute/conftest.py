import pytest

from tests.distribute import models


@pytest.fixture(scope="module")
def one_device():
    return models.fit_score_predict(models.build())
