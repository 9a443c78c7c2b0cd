import numpy as np

from memeray.inference.detector import Prediction
from memeray.inference.explain import Explanation, Parts
from memeray.reports.explanation import explanation_page
from tests.helpers import noise

MARKUP = '"><b/id="injected">'


def test_the_page_marks_the_strongest_word_and_region_and_keeps_text_as_text(open_page):
    effects = np.zeros(27)
    effects[[1, 2 + 9]] = 2, -1
    parts = Parts(["tea", MARKUP], noise(100, 50))
    found = Explanation(Prediction(0.9, MARKUP), MARKUP, parts, effects, {"text": 1.5, "picture": -0.25})
    page = open_page({"report.html": explanation_page(found, "tea")})
    assert page.locator("#words").inner_text() == f"tea {MARKUP}"
    first, second = page.locator("#strongest tr").all_inner_texts()[:2]
    assert "raises it by 2.00" in first and "upper, far right" in second and "lowers it by 1.00" in second
    picture, region = page.locator("#picture img").bounding_box(), page.locator("[title='-1.00']").bounding_box()
    place = [(region[axis] - picture[axis]) / picture[side] for axis, side in (("x", "width"), ("y", "height"))]
    np.testing.assert_allclose(place, [0.8, 0.2], atol=0.01)
