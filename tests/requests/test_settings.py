import pytest

from middleware.requests.settings import settings

read = settings.__wrapped__


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("MIDDLEWARE_TIMEOUT", text) for text in ("soon", "0", "-1", "nan", "5s")),
        ("MIDDLEWARE_CHECK", "yes"),
        ("MIDDLEWARE_SHARED_MEMORY", "2"),
    ],
)
def test_a_malformed_setting_is_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name}='{text}'"):
        read()


def test_empty_settings_are_defaults(monkeypatch):
    for name in "TIMEOUT", "CHECK", "SHARED_MEMORY":
        monkeypatch.setenv(f"MIDDLEWARE_{name}", "")
    assert (read().timeout, read().check, read().shared_memory) == (None, False, True)
    monkeypatch.setenv("MIDDLEWARE_TIMEOUT", " 2.5 ")
    assert read().timeout == 2.5
