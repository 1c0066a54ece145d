"""`depthwise_conv1d` and `conv_gate`. Calls go api -> function (with arguments) -> library."""
