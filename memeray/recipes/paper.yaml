# The paper's method is every setting's default.
name: memeray-paper
