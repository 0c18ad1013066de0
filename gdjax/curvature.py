sharpness = None
