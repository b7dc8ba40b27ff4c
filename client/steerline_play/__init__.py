"""The page of `steerline play`. `work/` computes, `page/` draws, and both have only the SDK's public names."""
