"""`ctc_loss`. Calls go api -> function (with arguments) -> library (with values) -> a backend."""
