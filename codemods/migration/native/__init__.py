"""Write autocast blocks, the scaler, and its calls. Nothing here knows of apex."""
