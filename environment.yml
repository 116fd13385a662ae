# The versions of the published results. From the checkout: conda env create -f environment.yml
name: loopcost
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - jax==0.12.1
      # With a driver older than 580, or a card older than Turing, write cuda12.
      - jax[cuda13]==0.12.1; sys_platform == "linux"
      - jaxlib==0.12.1
      - equinox==0.13.8
      - optax==0.2.9
      - numpy==2.5.5
      - scipy==1.18.1
      - pandas==3.1.2
      - matplotlib==3.11.2
      - seaborn==0.13.2
      - jupyter==1.1.1
      - papermill==2.7.0
      - pytest!=9.2.0
      - nbval==0.11.0
      - --editable .
