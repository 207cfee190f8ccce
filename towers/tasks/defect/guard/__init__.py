"""The guard of a defect model, which tells the frames that it can judge from all others."""
