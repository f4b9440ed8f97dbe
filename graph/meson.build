foreach folder : ['dims', 'ir', 'passes', 'io', 'schedule', 'analysis', 'file', 'target', 'params', 'report', 'session', 'batch']
  subdir(folder)
endforeach
