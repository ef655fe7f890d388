data:
  init_args:
    teacher:
      class_path: examples.custom_teacher.DyeTeacher
      init_args:
        strength: 0.9
