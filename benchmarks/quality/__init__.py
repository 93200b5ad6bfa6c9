"""Does one changed word train as well as AdamW, at settings that were tuned for AdamW?"""
