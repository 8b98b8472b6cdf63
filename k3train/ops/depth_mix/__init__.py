"""The softmax mix over depth of Attention Residuals."""
