import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

fractions = st.integers(0, 100).map(lambda percent: percent / 100)


@pytest.fixture(scope="module")
def prediction(client, xray_image):
    return client.predict(xray_image)


@given(
    st.sampled_from(["cautious", "screening"]),
    st.dictionaries(
        st.sampled_from(["ill", "covid"]), st.tuples(fractions, fractions).map(sorted).map(tuple)
    ),
)
@settings(max_examples=20)
def test_decide_again_equals_a_new_prediction(client, xray_image, prediction, point, thresholds):
    actual = prediction.decide_again(point, thresholds)
    expected = client.predict(
        xray_image, modality="xray", operating_point=point, thresholds=thresholds
    )
    assert (actual.label, actual.warnings, actual.bands) == (
        expected.label,
        expected.warnings,
        expected.bands,
    )


def test_decide_again_rejects_an_unknown_stage(prediction):
    with pytest.raises(ValueError, match="no stage is named 'sick'"):
        prediction.decide_again(thresholds={"sick": 0.5})
