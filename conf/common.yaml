root: . # where runs/ and artifacts/ live
json: false # print the result as one JSON object, alone on stdout
