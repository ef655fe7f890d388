# Table II, without the Reciprocal Flow Rectifier: the teacher's frames are used without warping.
model:
  init_args:
    flows: null
