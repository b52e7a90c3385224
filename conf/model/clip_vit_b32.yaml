# The shape of OpenAI's ViT-B/32, which is the schema's default. With `path`, that model's shape is used instead.
path: null
